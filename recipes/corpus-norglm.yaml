# The sources and languages of the NorGLM paper's 196 GB, unweighted, from your own downloads.
# Change a source's path with sources.mc4.input=..., or omit a source with sources.schibsted=null.
# The licences are summaries, which are recorded in the manifest. Each publisher's own terms apply.
extends: corpus
out: data/norglm
languages: [nb, nn, da, sv, de, en]

sources:
  schibsted:
    input: downloads/schibsted
    profile: news
    licence: Copyright Schibsted; by agreement only
  ncc:
    input: downloads/ncc
    format: ncc
    # The paper used the National Library's material that is free of copyright. That excludes
    # newspapers_online_* (CC BY-NC 2.0), and opensubtitles and wikipedia (CC BY-SA 3.0).
    doc_types: [books, 'newspaper*_ocr', 'newspaper*_pdf', 'government*', parliament, publicreports, 'lovdata*', 'maalfrid*']
    licence: CC0 1.0 for books and newspapers; NLOD 2.0 for the public sector's documents
  oscar:
    input: downloads/oscar
    format: oscar
    licence: CC0 1.0 for the annotations; Common Crawl's terms of use for the text
  mc4:
    input: downloads/mc4
    format: mc4
    licence: ODC-BY 1.0, and Common Crawl's terms of use
  reddit:
    input: downloads/reddit
    format: reddit
    languages: [nb, nn]
    licence: Copyright the authors; Reddit's Data API Terms
  twitter:
    input: downloads/twitter
    format: twitter
    languages: [nb, nn]
    licence: Copyright the authors; Twitter's Developer Agreement

decontaminate:
  against: downloads/nlebench
