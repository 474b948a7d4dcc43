"""The product with several rows, which decodes each weight once for a whole group of them."""
