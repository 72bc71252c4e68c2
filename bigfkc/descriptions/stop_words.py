"""English words that say nothing of a topic."""

from functools import cache

# scikit-learn lists these, but each can be what a text is about.
_TOPICAL = (
    "amount bill bottom call cry detail empty fill fire front full interest mill move name side system top"
)
_UNLISTED = "did does doing got having just using want"
_CONTRACTIONS = ("n't", "'s", "'m", "'ve", "'d", "'ll", "'re")
_PARTICLES = frozenset(["back", "down", "off", "out", "up"])


def is_stop_word(word: str, *, ends_phrase: bool = False) -> bool:
    """A particle, as in "top up", is part of the meaning at the end of a phrase."""
    if ends_phrase and word in _PARTICLES:
        return False
    return word in stop_words() or word.endswith(_CONTRACTIONS)


@cache
def stop_words() -> frozenset[str]:
    from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

    return (ENGLISH_STOP_WORDS - set(_TOPICAL.split())) | set(_UNLISTED.split())
