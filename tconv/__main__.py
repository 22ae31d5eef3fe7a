from tconv.cli import app

app(prog_name="tconv")
