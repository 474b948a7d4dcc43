"""Text as token ids and back, by a GGUF's own vocabulary and chat template."""

from qdequant.models.text.detokenizer import Detokenizer
from qdequant.models.text.stops import stop_tokens
from qdequant.models.text.text import Text

__all__ = ["Detokenizer", "Text", "stop_tokens"]
