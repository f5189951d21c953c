# The interface's text in Norwegian Bokmål and English.

# Navigation
annotate: {nb: Annoter, en: Annotate}
items: {nb: Oppgaver, en: Items}
item: {nb: Oppgave, en: Item}
overview: {nb: Oversikt, en: Overview}
coordinator: {nb: Koordinator, en: Coordinator}
other_language: {nb: English, en: Norsk}
log_out: {nb: Logg ut, en: Log out}
finished: {nb: Du har ingen oppgaver igjen. Takk for innsatsen!, en: You have no items left. Thank you!}
finished_shared:
  nb: Ingenting venter på deg nå. Kom tilbake når de andre har skrevet eller rettet noe.
  en: Nothing is waiting for you now. Come back when the others have written or corrected something.

# The list of items
filter_all: {nb: Alle, en: All}
filter_pending: {nb: Gjenstår, en: To do}
filter_drafts: {nb: Utkast, en: Drafts}
filter_done: {nb: Utført, en: Done}
no_items: {nb: Ingen oppgaver her., en: No items here.}
first_page: {nb: Første, en: First}
previous_page: {nb: Forrige, en: Previous}
next_page: {nb: Neste, en: Next}
last_page: {nb: Siste, en: Last}
state_new: {nb: Ny, en: New}
state_started: {nb: Påbegynt, en: In progress}
state_review: {nb: Til kontroll, en: To review}
state_complete: {nb: Ferdig, en: Final}
state_done: {nb: Levert, en: Submitted}
state_draft: {nb: Utkast, en: Draft}

# Every task
progress_counts: {nb: "{} utført, {} igjen", en: "{} done, {} left"}
instructions: {nb: Veiledning, en: Instructions}
shortcut_submit: {nb: lever, en: submit}
previous_item: {nb: Forrige oppgave, en: Previous item}
skip: {nb: Hopp over, en: Skip}
comment: {nb: Kommentar, en: Comment}
add_comment: {nb: Legg til en kommentar, en: Add a comment}
history: {nb: Historikk, en: History}
action_submit: {nb: leverte, en: submitted}
action_approve: {nb: godkjente, en: approved}
action_archive_draft: {nb: hadde et utkast, en: had a draft}
restore: {nb: Hent inn i skjemaet, en: Restore to the form}
conflict_title:
  nb: "{} leverte en annen versjon mens du redigerte"
  en: "{} submitted another version while you were editing"
conflict_shared:
  nb: "Ingenting er overskrevet. Her er den leverte versjonen: grønt finnes bare der, rødt bare hos deg. Ta med det du vil beholde i din versjon nedenfor, eller bruk den leverte. Utkastet ditt blir da liggende i historikken."
  en: "Nothing was overwritten. This is the submitted version: green is only in it, and red only in yours. Add what you want to keep to your version below, or use the submitted one. Your draft then stays in the history."
conflict_private:
  nb: "Dette ble levert fra en annen fane eller enhet. Bruk det, eller lever svaret nedenfor."
  en: "This was submitted from another tab or device. Use it, or submit the answer below."
use_saved_version: {nb: Bruk den leverte versjonen, en: Use the submitted version}
submit_resolution: {nb: Lever min versjon, en: Submit my version}
changed_notice:
  nb: Oppgaven ble endret mens du leste den. Se over den nye versjonen før du godkjenner.
  en: The item changed while you were reading it. Check the new version before you approve it.

# qa_summary
task_qa_summary: {nb: "Spørsmål, svar og sammendrag", en: "Questions, answers and summaries"}
instructions_qa_summary:
  nb: "Les artikkelen. Skriv så mange spørsmål du vil, med svar fra artikkelen, og deretter et sammendrag. Kontroller alle forslag mot artikkelen."
  en: "Read the article. Write as many questions as you like, with answers from the article, and then a summary. Check any suggestion against the article."
instructions_review:
  nb: "Kontroller at spørsmålene gir mening, at svarene og sammendraget stemmer med artikkelen, og at språket er godt. Godkjenn, eller rett i feltene. Etter en retting må de andre godkjenne på nytt."
  en: "Check that the questions make sense, that the answers and the summary agree with the article, and that the language is fluent. Approve, or correct the fields. After a correction, the others must approve again."
shortcut_answer: {nb: fra spørsmål til svar, en: from question to answer}
shortcut_add_turn: {nb: nytt spørsmål, en: new question}
shortcut_suggest: {nb: forslag, en: suggestion}
article: {nb: Artikkel, en: Article}
dialogue: {nb: Spørsmål og svar, en: Questions and answers}
question: {nb: Spørsmål, en: Question}
answer: {nb: Svar, en: Answer}
summary: {nb: Sammendrag, en: Summary}
add_turn: {nb: Nytt spørsmål, en: New question}
remove: {nb: Fjern, en: Remove}
undo: {nb: Angre, en: Undo}
covers_summary:
  nb: "Dekker spørsmålene og svarene innholdet i sammendraget?"
  en: "Do the questions and answers cover the summary?"
covers_summary_short: {nb: Dekker sammendraget, en: Covers the summary}
yes: {nb: Ja, en: Yes}
no: {nb: Nei, en: No}
suggest: {nb: Foreslå, en: Suggest}
accept: {nb: Godta, en: Accept}
edit: {nb: Rediger, en: Edit}
dismiss: {nb: Lukk, en: Dismiss}
has_approved: {nb: har godkjent, en: has approved}
has_not_approved: {nb: må godkjenne på nytt, en: must approve again}
other_editors:
  nb: "Denne oppgaven er også åpen hos {}. Hopp over for å unngå dobbeltarbeid."
  en: "This item is also open for {}. Skip it to avoid duplicate work."
changes: {nb: "Endringer, sist av {}", en: "Changes, most recently by {}"}
copy_turn: {nb: Ta med i min versjon, en: Use in my version}
copy_summary: {nb: Bruk dette sammendraget, en: Use this summary}
missing_turn: {nb: Skriv minst ett spørsmål med svar., en: Write at least one question with its answer.}
incomplete_turn:
  nb: "Hvert spørsmål må ha et svar, og hvert svar et spørsmål."
  en: "Every question needs an answer, and every answer a question."
missing_summary: {nb: Skriv et sammendrag., en: Write a summary.}
missing_coverage:
  nb: Merk av om spørsmålene og svarene dekker sammendraget.
  en: Mark whether the questions and answers cover the summary.

# rating
task_rating: {nb: Vurdering av oversettelser, en: Translation ratings}
instructions_rating:
  nb: "Gi oversettelsen to poengsummer fra 1 til 5. Dekning er hvor mye av meningen i originalen som er bevart. Flyt er hvor naturlig språket er, uansett mening. Merk av feilene du finner. Vurder på egen hånd, uten å rådføre deg med de andre."
  en: "Give the translation two scores from 1 to 5. Adequacy is how much of the original's meaning it conveys. Fluency is how natural its language is, whatever the meaning. Tag the errors that you find. Rate on your own, without consulting the others."
shortcut_score: {nb: "dekning, så flyt", en: "adequacy, then fluency"}
shortcut_errors: {nb: feil, en: errors}
source: {nb: Original, en: Original}
translation: {nb: Oversettelse, en: Translation}
adequacy: {nb: Dekning, en: Adequacy}
adequacy_question: {nb: "Hvor mye av meningen er bevart?", en: "How much of the meaning is conveyed?"}
adequacy_1: {nb: Ingenting, en: None}
adequacy_2: {nb: Lite, en: Little}
adequacy_3: {nb: Mye, en: Much}
adequacy_4: {nb: Det meste, en: Most}
adequacy_5: {nb: Alt, en: All}
fluency: {nb: Flyt, en: Fluency}
fluency_question: {nb: "Hvor naturlig er språket?", en: "How natural is the language?"}
fluency_1: {nb: Uforståelig, en: Unreadable}
fluency_2: {nb: Hakkete, en: Disfluent}
fluency_3: {nb: Unaturlig, en: Unnatural}
fluency_4: {nb: Godt, en: Good}
fluency_5: {nb: Feilfritt, en: Flawless}
errors: {nb: Feil, en: Errors}
errors_question: {nb: Merk av alle som forekommer., en: Tag all that occur.}
wrong_word: {nb: Feil ord, en: Wrong word}
missing_word: {nb: Manglende ord, en: Missing word}
word_order: {nb: Ordstilling, en: Word order}
extra_word: {nb: Overflødig ord, en: Extra word}
missing_score: {nb: Gi poeng for både dekning og flyt., en: Score both adequacy and fluency.}

# preference
task_preference: {nb: Sammenligning av svar, en: Preferences}
instructions_preference:
  nb: "Velg det beste svaret: først det som er riktig og gjør det oppgaven ber om, deretter det som har best språk. Lengde er ingen fordel i seg selv. Rekkefølgen er tilfeldig."
  en: "Pick the better completion: first the one that is correct and does what the prompt asks, then the one with better language. Length is no merit in itself. The order is random."
prompt: {nb: Oppgavetekst, en: Prompt}
completion: {nb: Svar, en: Completion}
choice_question: {nb: "Hvilket svar er best?", en: "Which completion is better?"}
choice_first: {nb: A er best, en: A is better}
choice_second: {nb: B er best, en: B is better}
choice_tie: {nb: Uavgjort, en: Tie}
missing_choice: {nb: "Velg et av svarene, eller uavgjort.", en: "Pick a completion, or a tie."}

# The overview
state_new_count: {nb: nye, en: new}
state_started_count: {nb: påbegynt, en: in progress}
state_complete_count: {nb: ferdige, en: final}
progress: {nb: Framdrift, en: Progress}
annotator: {nb: Annotatør, en: Annotator}
agreement: {nb: Enighet, en: Agreement}
approvals: {nb: Godkjenninger av siste versjon, en: Approvals of the latest version}
suggestions: {nb: Forslag, en: Suggestions}
field: {nb: Felt, en: Field}
manual: {nb: Skrevet uten forslag, en: Written without one}
shown: {nb: Forslag vist, en: Shown}
unchanged: {nb: Godtatt uendret, en: Accepted unchanged}
edited: {nb: Redigert, en: Edited}
unchanged_percent: {nb: "Uendret, % av viste", en: "Unchanged, % of shown"}
suggestions_note:
  nb: "Tallene gjelder siste versjon av hver oppgave. Et forslag som en kontrollør har rettet, regnes som redigert."
  en: The counts are of each item's latest version. A suggestion that a reviewer has corrected counts as edited.
scores: {nb: Gjennomsnitt og enighet, en: Means and agreement}
set: {nb: Datasett / system, en: Dataset / system}
all: {nb: Alle, en: All}
ratings: {nb: Vurderinger, en: Ratings}
kappa: {nb: Kappa, en: Kappa}
kappa_note:
  nb: "Fleiss' kappa, over oppgaver med minst to annotatører: 0 er tilfeldig enighet, og 1 er full enighet."
  en: "Fleiss' kappa, over the items with at least two annotators: 0 is chance agreement, and 1 is full agreement."
error_percent: {nb: "Feil, i prosent av vurderingene", en: "Errors, as a percentage of ratings"}
win_rates: {nb: Vinnerandel, en: Win rates}
win_rates_note:
  nb: "Tallene gjelder den første modellen. Hver oppgave avgjøres av flest stemmer, og uavgjort teller som en halv seier."
  en: "The figures are for the first model. The most votes decide each item, and a tie counts as half a win."
models: {nb: Modeller, en: Models}
wins: {nb: Seire, en: Wins}
ties: {nb: Uavgjort, en: Ties}
losses: {nb: Tap, en: Losses}
win_rate: {nb: "Vinnerandel, %", en: "Win rate, %"}
interval: {nb: "95 %-intervall", en: "95% interval"}
votes: {nb: Stemmer, en: Votes}
longer_wins: {nb: "Lengste svar vinner, %", en: "Longer one wins, %"}
results_hidden:
  nb: "Bare koordinatoren ser resultatene, slik at vurderingene forblir uavhengige."
  en: "Only the coordinator sees the results, so that the annotations stay independent."
exports: {nb: Eksport, en: Exports}

# Errors, by HTTP status
error_400: {nb: Forespørselen er ugyldig., en: The request is invalid.}
error_401:
  nb: Åpne den personlige lenken din for å logge inn. Du får den av koordinatoren.
  en: Open your personal link to log in. The coordinator has it.
error_403:
  nb: Denne innloggingen har ikke tilgang. Åpne din egen lenke på nytt.
  en: This login does not have access. Open your own link again.
error_404: {nb: Siden finnes ikke., en: The page does not exist.}
error_409: {nb: Oppgaven er endret av noen andre., en: Someone else has changed the item.}
error_413: {nb: Teksten er over 1 MB. Kort den ned., en: The text is over 1 MB. Shorten it.}
error_429:
  nb: Vent på forslagene du allerede har bedt om.
  en: Wait for the suggestions that you have already requested.
error_502:
  nb: "Modellen ga ikke noe forslag. Skriv selv, eller prøv igjen."
  en: "The model gave no suggestion. Write your own, or try again."
error_503:
  nb: Serveren kan ikke lagre nå. Si fra til koordinatoren.
  en: The server cannot save at the moment. Tell the coordinator.

# Keys that start with script_ are passed to the page's scripts.
script_submit: {nb: Lever, en: Submit}
script_approve: {nb: Godkjenn, en: Approve}
script_correct: {nb: Lever retting, en: Submit correction}
script_saving: {nb: Lagrer …, en: Saving…}
script_saved: {nb: Utkastet er lagret, en: Draft saved}
script_offline: {nb: Ingen kontakt med serveren., en: No connection to the server.}
script_kept:
  nb: "Utkastet ligger i nettleseren, og sendes automatisk."
  en: "The draft is kept in this browser, and is sent automatically."
script_keep_open: {nb: Ikke lukk fanen før utkastet er lagret., en: Keep this tab open until the draft is saved.}
script_generating:
  nb: Lager et forslag. Du kan skrive videre imens.
  en: Generating a suggestion. You can keep typing.
script_needs_question: {nb: Skriv spørsmålet først., en: Write the question first.}
