"""Figures that a browser draws from a JSON specification: Plotly's, and Altair's Vega-Lite."""
