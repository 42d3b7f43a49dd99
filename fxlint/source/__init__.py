"""The user's source: stack frames, syntax trees and spans."""
