"""Training metrics, HTML reports and file inspection."""
