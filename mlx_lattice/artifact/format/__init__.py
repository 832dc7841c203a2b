"""The text of a graph: its dialect, parser and verifier. Nothing here touches an array."""
