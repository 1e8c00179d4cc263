"""Escapes text as ASCII that LaTeX typesets without packages, in any engine and font encoding."""

import re
import unicodedata
from functools import lru_cache

_SYMBOLS = (
    "\\textbackslash ~textasciitilde ^textasciicircum <textless >textgreater |textbar "
    "`textasciigrave ßss øo ØO łl ŁL æae ÆAE œoe ŒOE ıi –textendash —textemdash "
    "‘textquoteleft ’textquoteright “textquotedblleft ”textquotedblright …dots "
    "·textperiodcentered °textdegree †dag ‡ddag §S ©textcopyright ®textregistered £pounds"
)
_REPLACEMENTS = {word[0]: rf"\{word[1:]}{{}}" for word in _SYMBOLS.split()}
_REPLACEMENTS |= {character: "\\" + character for character in "&%$#_{}"}
_REPLACEMENTS['"'] = r"\texttt{\char34}"
_MATH_SYMBOLS = (
    "±pm ×times ≈approx ≤leq ≥geq ∞infty →rightarrow ←leftarrow ↑uparrow ↓downarrow "
    "αalpha βbeta γgamma δdelta εepsilon ζzeta ηeta θtheta ιiota κkappa λlambda "
    "μmu νnu ξxi πpi ρrho σsigma τtau υupsilon φphi χchi ψpsi ωomega "
    "ΓGamma ΔDelta ΘTheta ΛLambda ΞXi ΠPi ΣSigma ΦPhi ΨPsi ΩOmega"
)
_REPLACEMENTS |= {word[0]: rf"$\{word[1:]}$" for word in _MATH_SYMBOLS.split()}
_ACCENTS = dict(
    zip(
        "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0323\u0327",
        "`'^~=u.\"rHvdc",
        strict=True,
    )
)


def escape_latex(text: str) -> str:
    """Escape `text`. Characters that the default fonts lack are written as `[U+XXXX]`."""
    # Break up repeated characters that would form a dash or quotation mark ligature.
    return re.sub(r"([-',])(?=\1)", r"\1{}", "".join(map(_escape_character, text)))


@lru_cache(maxsize=4096)
def _escape_character(character: str) -> str:
    if character in _REPLACEMENTS:
        return _REPLACEMENTS[character]
    if character.isascii() and character.isprintable():
        return character
    nfkd = unicodedata.normalize("NFKD", character)
    base, accents = nfkd[0], nfkd[1:]
    if accents and base.isascii() and base.isalpha() and all(map(_ACCENTS.get, accents)):
        # LaTeX cannot stack accents, so keep only the first.
        return rf"\{_ACCENTS[accents[0]]}{{{base}}}"
    if nfkd != character and base < "\u0400" and not any(map(unicodedata.combining, nfkd)):
        kind = unicodedata.decomposition(character).partition(" ")[0]
        formats = {"<super>": r"\textsuperscript{%s}", "<sub>": r"\textsubscript{%s}"}
        return formats.get(kind, "%s") % "".join(map(_escape_character, nfkd))
    return f"[U+{ord(character):04X}]"
