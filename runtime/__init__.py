"""The modelling language on numpy. Running a model here defines what it means."""
