"""The tasks' rules, through the HTTP interface."""

import errno
import json
import re
from unittest.mock import Mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from norglm.annotate.tasks.qa_summary import MAX_TURNS
from norglm.annotate.word_diff import compute_word_diff
from tests.annotate.support import NAMES, build_dialogue, open_application, read_export, write_project

ARTICLES = [{"article": f"Artikkel {index}."} for index in range(4)]
TRANSLATIONS = [
    {"source": f"Text {index}.", "translation": f"Tekst {index}.", "system": f"system-{index % 2}"}
    for index in range(4)
]


def test_an_edit_resets_the_approvals_and_only_final_items_are_exported(tmp_path, run_cli):
    project_path = write_project(tmp_path, "qa_summary", ARTICLES)
    corrected = build_dialogue(summary="Kari vant løpet.", covers_summary=False)
    with open_application(project_path) as app:
        author, first_reviewer, second_reviewer = app.annotators
        for login in (author, author, first_reviewer):  # The repeated request is not a second approval.
            login.send_content(1, build_dialogue())
        second_reviewer.send_content(1, corrected)
        assert "Kari vant<ins> løpet</ins>." in author.get_page("/items/1")
        assert [login.get_next_item_id() for login in (author, second_reviewer)] == [1, 2]
        author.send_content(1, corrected | {"comment": "Enig."})
        assert run_cli("annotate", project_path, "--export").out.count(": 0 records") == 2

        assert first_reviewer.get_next_item_id() == 1
        first_reviewer.send_content(1, corrected | {"summary": {"text": " Kari vant løpet.\n"}})
        assert ["3 / 3", "1"] in app.coordinator.get_table_rows()
        history = re.findall(r"<h3>Script (.) (\w+)", app.coordinator.get_page("/items/1"))
        assert list(map(" ".join, history)) == ["B approved", "Å approved", "C submitted", "B approved", "Å submitted"]
    assert read_export(project_path, "contain") == []
    (record,) = read_export(project_path, "not_contain")
    assert record["summary"] == "Kari vant løpet."
    assert record["question_answer"] == [["Hvem?", "Kari"]]
    assert record["annotators"] == NAMES


def test_the_same_three_must_agree_unless_one_leaves_the_project(tmp_path):
    project_path = write_project(tmp_path, "qa_summary", ARTICLES[:1], annotators=[*NAMES, "Script D"])
    corrected = build_dialogue(summary="Rettet.")
    with open_application(project_path) as app:
        author, first_reviewer, second_reviewer, substitute = app.annotators
        author.send_content(1, build_dialogue())
        for login in (first_reviewer, second_reviewer):
            login.send_content(1, corrected)
        assert substitute.get_next_item_id() is None
    with open_application(project_path, "annotators=[Script B, Script C, Script D]") as app:
        assert app.client.get(f"/login/{author.token}").status_code == 401
        assert app.annotators[2].get_next_item_id() == 1
        app.annotators[2].send_content(1, corrected)
    assert len(read_export(project_path, "contain")) == 1


def test_a_stale_edit_or_approval_is_a_conflict(tmp_path):
    with open_application(write_project(tmp_path, "qa_summary", ARTICLES)) as app:
        first, second, third = app.annotators
        first.send_content(1, build_dialogue())
        second.send_content(1, build_dialogue(summary="Andre versjon."), base_revision_id=1)
        first.send_content(1, build_dialogue(summary="Samtidig."), base_revision_id=1, expected_status=409)
        third.send_content(1, build_dialogue(), base_revision_id=1, expected_status=409)

        assert 'id="conflict"' in first.get_page("/items/1")
        assert "\nSamtidig.</textarea>" in first.get_page("/items/1")
        reviewer_page = third.get_page("/items/1")
        assert "\nAndre versjon.</textarea>" in reviewer_page
        assert not re.search('id="conflict"|Samtidig|Script C has approved', reviewer_page)

        first.send_request("/items/1/discard", {})
        assert "\nAndre versjon.</textarea>" in first.get_page("/items/1")
        assert "Samtidig." in first.get_page("/items/1").partition('id="history"')[2]
        assert "Samtidig." not in app.coordinator.get_page("/items/1")


def test_a_draft_is_not_acknowledged_if_it_cannot_be_synced(tmp_path, monkeypatch):
    with open_application(write_project(tmp_path, "qa_summary", ARTICLES)) as app, monkeypatch.context() as patch:
        patch.setattr("os.fsync", Mock(side_effect=OSError(errno.ENOSPC, "No space left on device")))
        app.annotators[0].send_content(1, build_dialogue(), "draft", expected_status=503)


def test_a_draft_from_another_tab_moves_to_the_history(tmp_path):
    with open_application(write_project(tmp_path, "qa_summary", ARTICLES)) as app:
        login = app.annotators[0]
        version = login.send_content(3, build_dialogue(summary="Påbegynt"), "draft")["draft_version"]
        login.send_content(3, build_dialogue(summary="Fane én"), "draft", version=version)
        login.send_content(3, build_dialogue(summary="Fane to"), "draft", version=version)
        assert login.get_next_item_id() == 3
        login.send_content(3, build_dialogue(summary="Fane tre"), version=version)
        history = login.get_page("/items/3").partition('id="history"')[2]
        assert re.findall(r"Summary:</b> (.*?)</p>", history) == ["Fane tre", "Fane to", "Fane én"]


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (build_dialogue([(" ", "")]), "at least one question"),
        (build_dialogue([("Hvem?", "")]), "needs an answer"),
        (build_dialogue(summary="\n"), "Write a summary"),
        (build_dialogue(covers_summary=None), "Mark whether"),
    ],
)
def test_an_incomplete_submission_is_rejected(tmp_path, content, expected_message):
    with open_application(write_project(tmp_path, "qa_summary", ARTICLES)) as app:
        assert expected_message in app.annotators[0].send_content(1, content, expected_status=422)["message"]


def test_a_dialogue_with_too_many_turns_is_rejected(tmp_path):
    with open_application(write_project(tmp_path, "qa_summary", ARTICLES)) as app:
        app.annotators[0].send_content(1, {"turns": [{}] * MAX_TURNS}, "draft")
        app.annotators[0].send_content(1, {"turns": [{}] * (MAX_TURNS + 1)}, "draft", expected_status=400)


def test_annotators_get_different_items_and_skipped_items_come_last(tmp_path):
    with open_application(write_project(tmp_path, "rating", TRANSLATIONS, annotations_per_item=1)) as app:
        first, second, third = app.annotators
        assert [login.get_next_item_id() for login in app.annotators] == [1, 2, 3]
        assert first.get_next_item_id("?skip=1") == 4
        for login, item_id in ((first, 4), (second, 2), (third, 3)):
            login.send_content(item_id, {"adequacy": 1, "fluency": 1})
        assert first.get_next_item_id() == 1
        assert first.send_content(1, {"adequacy": 1, "fluency": 1}) == {"next_path": f"{first.root_path}/"}
        assert second.get_next_item_id() is None
        assert re.findall(r'/items/(\d)"', first.get_page("/items?filter=done&page=9")) == ["1", "4"]


def test_the_overview_equals_score_agreement_after_changes_and_a_restart(tmp_path, run_cli):
    project_path = write_project(tmp_path, "rating", TRANSLATIONS, annotators=["Min", "Max", "Sum"])
    with open_application(project_path) as app:
        app.annotators[0].send_content(1, {"adequacy": 5, "fluency": 5, "errors": ["extra_word"]})
        for item_id in range(1, 5):
            for index, login in enumerate(app.annotators[: 2 + item_id % 2]):
                login.send_content(item_id, {"adequacy": item_id, "fluency": 1 + item_id * index % 3})
        table_rows = app.coordinator.get_table_rows()
    with open_application(project_path) as app:
        assert app.coordinator.get_table_rows() == table_rows

    summary = json.loads(run_cli("score", "agreement", tmp_path / "out/ratings.jsonl", "--json").out)
    for name, scores in {"All": summary, **summary["by_set"]}.items():
        figures = [f"{scores[aspect][key]:.2f}" for aspect in ("adequacy", "fluency") for key in ("mean", "kappa")]
        assert [name, str(scores["fluency"]["items"]), str(scores["fluency"]["ratings"]), *figures] in table_rows
    assert summary["adequacy"] == {"mean": 2.4, "kappa": 1, "items": 4, "ratings": 10}
    assert ["All", *["0.00"] * 4] in table_rows


def test_votes_are_blind_and_the_majority_decides(tmp_path):
    rows = [
        {"prompt": f"Oppgave {index}", "candidates": ["Et godt svar", "Feil"], "models": ["model-z", "model-a"]}
        for index in range(24)
    ]
    project_path = write_project(tmp_path, "preference", rows)
    votes_by_item = {1: ["good", "bad", "tie"], 2: ["tie", "tie", "good"], 3: ["bad", "bad", "good"]}
    good_first_count = 0
    with open_application(project_path) as app:
        for item_id in range(1, 25):
            for login, vote in zip(app.annotators, votes_by_item.get(item_id, ["good"] * 3), strict=True):
                page = login.get_page(f"/items/{item_id}")
                assert "model-" not in page
                is_good_first = page.index("Et godt svar") < page.index("Feil")
                good_first_count += is_good_first
                choice = vote if vote == "tie" else "first" if is_good_first == (vote == "good") else "second"
                login.send_content(item_id, {"choice": choice}, base_revision_id=0)
        assert re.search(f"""value='"{choice}"'[^>]*checked""", login.get_page("/items/24"))
        assert ["model-a – model-z", "1", "2", "21", "8.33", "2–26"] in app.coordinator.get_table_rows()
    assert 10 < good_first_count < 62  # A fair coin is outside this range with a probability below 1e-9.
    records = read_export(project_path, "preferences")
    assert [record["item"] for record in records] == list(range(3, 25))
    assert [record["chosen"] for record in records] == ["Feil", *["Et godt svar"] * 21]
    assert [record["chosen_model"] for record in records[:2]] == ["model-a", "model-z"]
    assert len(read_export(project_path, "votes")) == 72


@given(st.text("ab. \n"), st.text("ab. \n"))
def test_a_word_diff_contains_both_texts(old_text, new_text):
    spans = compute_word_diff(old_text, new_text)
    assert "".join(text for tag, text in spans if tag != "insert") == old_text
    assert "".join(text for tag, text in spans if tag != "delete") == new_text
