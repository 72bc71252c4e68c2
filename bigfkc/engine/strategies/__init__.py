"""Strategies decide which points the core sees. See `docs/strategies.md`.

Start with `sample_and_extend`, `single_pass` and `online`, which are the strategies of the papers.
"""
