"""MiniCPM-V 2.5 to 4.5 and MiniCPM-o 4.5, for which transformers has no model."""
