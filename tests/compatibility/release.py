"""Lets a script run on the code of an earlier commit."""

import os
import sys


def use_release(tree):
    """`tree` is from `git archive`, with its CPU library in boxforge/native/lib."""
    # An editable install would send `import boxforge` to this checkout.
    sys.meta_path[:] = [one for one in sys.meta_path if "editable" not in type(one).__module__]
    sys.path.insert(0, str(tree))
    # The builder's process must not see that install either. The library may have no variants.
    sys.executable = sys._base_executable
    os.environ.update(PYTHONPATH=os.pathsep.join(sys.path), BOXFORGE_SIMD="baseline")
    import boxforge

    assert boxforge.__file__.startswith(str(tree)), boxforge.__file__
