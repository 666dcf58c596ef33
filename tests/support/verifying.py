"""Verifies models that are in memory, and an original that is recognised already."""

from boxforge.graph_rewrite import Prepared
from boxforge.verify import Run, Settings, Subject, open_sides


def verify_models(original, found, converted, images):
    prepared = Prepared(original, None, (), ())
    subjects = Subject.original("", original, prepared, found), Subject.converted("", converted)
    return Run(open_sides(subjects, images, Settings())).to_the_end()
