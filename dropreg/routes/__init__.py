"""The mathematics. Every route is a function of one `Case`."""
