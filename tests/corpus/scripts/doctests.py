"""
>>> 1 + 1
3
"""

import doctest

TEXT = """
In [1]: kept
... and this
%not_a_magic
!nor this
get_ipython().system('nor that')
"""
print(repr(TEXT), bool(__file__), doctest.testmod())
