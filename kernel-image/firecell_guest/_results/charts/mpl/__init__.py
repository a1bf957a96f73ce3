"""Figures drawn by matplotlib, also on behalf of pandas and seaborn."""
