"""Theorems about dropout, each checked against a witness that does not use its formula."""
