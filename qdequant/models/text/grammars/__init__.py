"""JSON schemas and grammars as masks of tokens, through llguidance, which is imported only when one is compiled."""

from qdequant.models.text.grammars.builder import GrammarBuilder, Grammars
from qdequant.models.text.grammars.matching import Grammar

__all__ = ["Grammar", "GrammarBuilder", "Grammars"]
