"""Operations on packed weights: each a kernel skeleton that takes any format, and its host wrapper."""
