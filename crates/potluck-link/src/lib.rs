//! How Potluck's processes find, trust and talk to each other on one host.
