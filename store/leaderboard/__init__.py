"""Ranking, comparison and the data of the motion viewer."""
