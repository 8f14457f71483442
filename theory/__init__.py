"""The estimators and the closed forms. Nothing here knows a particular model."""
