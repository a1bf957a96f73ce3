"""What is done for speed changes nothing that a user can see. Nothing here is timed."""

from matplotlib.font_manager import fontManager

from support import stdout_of


def test_a_quick_start_leaves_the_collector_on_and_the_postscript_fonts_whole(box):
    code = """
import gc, io, matplotlib.pyplot as plt
from matplotlib.font_manager import fontManager
with plt.rc_context({"ps.useafm": True}):
    plt.title("AV")
    plt.savefig(picture := io.BytesIO(), format="ps")
print(gc.isenabled(), b"/Helvetica" in picture.getvalue())
print(sorted((font.name, font.style, font.weight) for font in fontManager.afmlist if "mpl-data" in font.fname))
"""
    own = sorted((font.name, font.style, font.weight) for font in fontManager.afmlist if "mpl-data" in font.fname)
    assert stdout_of(box, code).splitlines() == ["True True", str(own)]
