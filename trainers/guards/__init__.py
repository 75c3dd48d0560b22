"""The checks that go on while a run trains: do the ranks still agree, and does it matter how a batch is split?"""
