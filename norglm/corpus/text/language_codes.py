"""The codes of the languages that py3langid identifies. They are listed here because its model is slow to load."""

DEFAULT_LANGUAGES = ("nb", "nn", "da", "sv", "de", "en", "se")
SOURCE_CODE_LANGUAGE = "code"
"""The language of every document with the `code` profile."""

_CODES = """
ace af am an ar ary arz as az ba bcl be bg bn br bs ca crh cs cy da de dz el en eo es et eu ext fa fi fo fr fuv fy ga
gcf gcr gd gl gom grc gu gug guw ha hbo he hi hr ht hu hy id ig is it ja jv ka kab kik kk km kn ko ku ky la lb lg lij ln
lo lt ltg lv mg mk ml mn mr ms mt my nb ne nl nn nso oc om or pa pcm pl ps pt qu ro ru rw sa sdh se si sk sl sn so sq sr
st sv sw ta te tg th tk tl tr tt ug uk ur uz uzs vec vi vo wa wuu xh yo yue zh zu
"""
LANGUAGE_CODES = tuple(_CODES.split())
