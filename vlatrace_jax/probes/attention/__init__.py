"""Where the action queries look: tables, views and a report section."""
