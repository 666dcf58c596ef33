"""Finds which columns of the table hold the box, the scores and the rest."""
