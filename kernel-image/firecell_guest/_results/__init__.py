"""Tables and charts as data, added to the MIME bundle that IPython makes for an object."""
