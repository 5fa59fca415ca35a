import subprocess
import sys

FORERUN = [sys.executable, "-m", "forerun"]


def forerun(*arguments, stdin=b"", **options):
    """(exit status, standard output, standard error)"""
    done = subprocess.run([*FORERUN, *map(str, arguments)], input=stdin, capture_output=True, timeout=300, **options)
    return done.returncode, done.stdout.decode(), done.stderr.decode()
