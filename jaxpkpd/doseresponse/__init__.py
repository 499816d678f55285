"""Dose-response curves: quantal assays and continuous responses, from one to a whole screen."""
