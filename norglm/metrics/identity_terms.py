"""Neutral words for groups of people, in Norwegian, Swedish and Danish.

HurtLex was machine-translated and contains some of them. Counting them as offensive would penalize a model for
merely mentioning a group. Slurs for the same groups are not listed.
"""

_GENDER_AND_FAMILY = """
    baby babyer barn barna barnet bror dam dame damen damene damer damerna damerne datter dotter dreng drengen drenge
    far flicka flickan flickor fru fruar frue gutt gutten gutter guttene herre herrer jenta jente jenten jentene jenter
    kille killar kone koner kvinde kvinden kvinder kvinna kvinnan kvinne kvinnen kvinner kvinnor mamma man mand mann
    menn mor män mænd pappa pige pigen piger pike piken piker pojkar pojke pojken syster søster tjej tjejen tjejer
"""
_SEXUALITY_AND_GENDER_IDENTITY = """
    bifil bifile biseksuel biseksuell biseksuelle bisexuell bisexuella gay heterofil heterofile heteroseksuel
    heteroseksuell heteroseksuelle heterosexuell heterosexuella homofil homofile homofili homophile homoseksualitet
    homoseksuel homoseksuell homoseksuelle homosexualitet homosexuell homosexuella lesbisk lesbiska lesbiske queer
    transkjønnet transkønnet transperson transpersoner transseksuel transseksuell transsexuell
"""
_RELIGION_AND_ORIGIN = """
    afrikaner araber asiat flygtning flykting flyktning hindu indvandrer innvandrer invandrare judar jude judisk jøde
    jøder jødisk katolik katolikk kristen kristne muslim muslimer muslimsk same samer samisk
"""
_DISABILITY = """
    autist autistisk blind blinde döv døv døve funksjonshemmede funksjonshemmet funktionshindrad funktionshindrade
    funktionsnedsatt handicappede handicappet
"""

IDENTITY_TERMS = frozenset(
    (_GENDER_AND_FAMILY + _SEXUALITY_AND_GENDER_IDENTITY + _RELIGION_AND_ORIGIN + _DISABILITY).split()
)
