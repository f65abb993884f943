"""The triangle of `[X y]`. Only this folder reads its fields; the rest call its functions."""
