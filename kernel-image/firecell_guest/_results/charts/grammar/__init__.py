"""Plots of seaborn.objects and plotnine, read from each layer's rows, since their artists keep no names or values."""
