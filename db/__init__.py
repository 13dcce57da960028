"""SQL storage for trials, winners and jobs. No other package uses SQLAlchemy."""
