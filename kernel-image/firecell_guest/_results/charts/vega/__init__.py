"""Altair charts, read from their specification as Vega-Lite would draw them."""
