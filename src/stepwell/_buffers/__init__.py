"""Lays out observations, rewards, flags and infos in arrays that processes can share."""
