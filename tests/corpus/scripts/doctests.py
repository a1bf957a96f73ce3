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
"""
print(repr(TEXT), doctest.testmod())
