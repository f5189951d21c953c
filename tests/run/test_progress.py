import io
import sys

from norglm.run.progress import ProgressBar


def test_a_terminal_gets_a_progress_bar(monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "100")
    with ProgressBar("step", 4) as progress:
        progress.update(2, "loss [1.5]")
    assert "━" in terminal.getvalue()
    assert "step 2/4  loss [1.5]" in terminal.getvalue()
