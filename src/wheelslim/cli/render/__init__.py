"""Render the dataclasses of `wheelslim.reports` as text, Markdown and HTML.

Each command has a module of its own name, which yields the lines of its text report. Start at
`show.py` or `repair.py`. `layout.py` has the tables and the line wrapping that they share.
`markdown.py` writes Markdown, and `page.py` writes the HTML page of `show --html`.
"""
