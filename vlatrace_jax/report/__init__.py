"""Pages, figures and tables, made from results and never from a model."""
