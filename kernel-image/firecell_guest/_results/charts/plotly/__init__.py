"""Plotly figures, read from their specification as plotly.js would draw them."""
