"""`--write-tests`: a confirmed finding as a pytest file that needs only torch and the user's code."""
