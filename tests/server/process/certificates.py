"""Makes a private CA, and a server's certificate under it, with the `openssl` command."""

import subprocess

EC_KEY = "-newkey ec -pkeyopt ec_paramgen_curve:P-256"


def make_certificates(folder):
    """Write root.pem, and for 127.0.0.1 chain.pem, server.key and both.pem, and unusable files."""

    def openssl(arguments):
        subprocess.run(["openssl", *arguments.split()], cwd=folder, check=True, capture_output=True)

    def issue(name, options):
        files = f"-keyout {name}.key -out {name}.pem"
        openssl(f"req -x509 -nodes -days 2 -subj /CN={name} {files} {options}")

    authority = f"{EC_KEY} -addext keyUsage=keyCertSign"
    issue("root", authority)
    issue("middle", f"{authority} -CA root.pem -CAkey root.key")
    leaf = "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
    issue("server", f"{EC_KEY} -CA middle.pem -CAkey middle.key {leaf}")
    issue("rsa", "-newkey rsa:2048")
    openssl("pkey -in server.key -aes256 -passout pass:secret -out encrypted.key")
    openssl("x509 -in server.pem -outform DER -out server.der")
    chain = (folder / "server.pem").read_text() + (folder / "middle.pem").read_text()
    (folder / "chain.pem").write_text(chain)
    (folder / "both.pem").write_text((folder / "server.key").read_text() + chain)
    (folder / "cut.pem").write_text(chain[:200])
    return folder
