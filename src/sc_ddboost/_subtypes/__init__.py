"""Inference of cell subtypes that conditions and samples share."""
