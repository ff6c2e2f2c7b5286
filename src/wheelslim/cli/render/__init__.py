"""Render the dataclasses of `wheelslim.reports` as text, Markdown and HTML.

Each command's text report comes from the module named after the command. Start at `show.py` or
`repair.py`. `layout.py` has the tables and the line wrapping that all the reports share.
`markdown.py` writes Markdown, and `page.py` writes the HTML page of `show --html`.
"""
