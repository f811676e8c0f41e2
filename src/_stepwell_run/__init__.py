"""The start of `stepwell run`, which imports only the standard library.

It is apart from `stepwell`, whose import would load NumPy and Gymnasium before the script begins.

`command` becomes a new Python, as `python script.py` would start it. That imports
`startup/sitecustomize.py`, which calls `hooks.begin`. Once the script has imported one of the
classes that we replace, `hooks` has `stepwell._tools.run` make its instances.
"""
