"""The web page on which a user scrubs through a recording, and marks ranges that training excludes."""
