"""Scores a model's predictions on a text, alone or beside a base's."""
