"""Records what a run achieved.

It logs metrics, benchmarks the saved heads, and writes the HTML report and the model card.
"""
