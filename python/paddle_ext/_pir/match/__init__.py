"""Finds a formula in a program, however it is spelled, and replaces it.

`terms` reads ops as arithmetic, `patterns` is the language of rules, and `matcher` compares the
two. `checks` decides whether a match may be replaced, `search` goes through a program, and only
`rewrite` changes it.
"""
