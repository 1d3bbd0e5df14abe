from importlib.metadata import version as installed

project = "sc_ddboost"
author = copyright = "The sc_ddboost developers"
release = installed("sc-ddboost")

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.autosummary", "sphinx.ext.napoleon"]
exclude_patterns = ["_build"]
default_role = "literal"

myst_enable_extensions = ["amsmath", "dollarmath"]
myst_heading_anchors = 3

autodoc_typehints = "none"
napoleon_google_docstring = False
# Returns sections list fields in prose, which Napoleon would take for types.
napoleon_custom_sections = [("Returns", "notes_style")]

html_theme = "sphinx_book_theme"
html_title = project
