"""Markdown tables, a row at a time, so that a long run shows its results as they come."""


def print_cells(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*headings):
    print_cells(*headings)
    print_cells(*["---"] * len(headings))
