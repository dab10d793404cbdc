import shlex

import pytest

from cowfs.capture.policy import Policy
from cowfs.settings import Settings
from cowfs.text.secret_labels import mask_arguments, mentions_a_secret_file
from cowfs.text.secret_names import SecretNames
from cowfs.text.secrets import mask, mask_contents, mask_patch

# Joined here, so that no scanner takes this file for a leak.
TAIL = "4eC39HqLyjWDarjtT1zdp7dc"


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("KEY=value make deploy", "KEY=*** make deploy"),
        ("export AWS_SECRET_ACCESS_KEY='a b'; make", "export AWS_SECRET_ACCESS_KEY=***; make"),
        ("PGPASSWORD=p@ss&word psql; DB_PASS=x y", "PGPASSWORD=*** psql; DB_PASS=*** y"),
        ("sh -c 'echo API_KEY=abc > .env'", "sh -c 'echo API_KEY=*** > .env'"),
        ('{"apiKey": "a\\"b", "user": "me"}', '{"apiKey": ***, "user": "me"}'),
        ('curl -d "{\\"password\\":\\"abc\\"}"', 'curl -d "{\\"password\\":***}"'),
        ("Password: hunter\r\nthen deploy", "Password: ***\r\nthen deploy"),
        ('login --password "cut in the mid', "login --password ***"),
        ("deploy --api-key abc --verbose", "deploy --api-key *** --verbose"),
        ("curl -H 'Authorization: Bearer abc' host", "curl -H 'Authorization: Bearer ***' host"),
        ('curl -H "authorization: Basic bWU6eA==" host', 'curl -H "authorization: Basic ***" host'),
        ("curl -H 'X-Api-Key: abc' -H 'Cookie: a=b; c=d'", "curl -H 'X-Api-Key: ***' -H 'Cookie: ***'"),
        ("curl -s -u me:abc host", "curl -s -u me:*** host"),
        ("psql postgres://me:p@ss@db/app redis://:abc@db", "psql postgres://me:***@db/app redis://:***@db"),
        ("mysql -u root -pabc app", "mysql -u root -p*** app"),
        ("sshpass -p abc ssh -p 22 host", "sshpass -p *** ssh -p 22 host"),
        ("my password is hunter2 so log in", "my password is *** so log in"),
        ("set the passphrase to 'open sesame'", "set the passphrase to ***"),
        (f"use sk-ant-{TAIL} here", "use *** here"),
        (f"git clone https://ghp_{TAIL}@host/r", "git clone https://***@host/r"),
        ("id AKIA" + "A1" * 8, "id ***"),
        (f"send eyJ{TAIL}.{TAIL}.x on", "send *** on"),
        (f"try {TAIL}/{TAIL} again", "try *** again"),
        ("-----BEGIN RSA PRIVATE" + " KEY-----\nabc\nd", "-----BEGIN RSA PRIVATE" + " KEY-----***"),
    ],
)
def test_credentials_are_masked_and_the_rest_stays(text, masked):
    assert mask(text) == masked
    assert mask(masked) == masked


@pytest.mark.parametrize(
    "text",
    [
        "Fix the token refresh, and the password is wrong in the bearer token test",
        "KeyError: 'name' in monkey=1 with KEYBOARD=us, max_tokens=100 and bypass=yes",
        "git checkout 15a0936f1c2d4e5b6a7980c1d2e3f4a5b6c7d8e9 && mkdir -p a/b",
        "Edit src/components/UserProfileCard2/UserProfileCardHeader.tsx",
        'TOKEN=$GITHUB_TOKEN KEY="$(cat k)" deploy --key-file id.pem --password-stdin x',
        "if token == other: open http://localhost:8080/a@b",
        "rm -r /tmp/550e8400-e29b-41d4-a716-446655440000 sk-learn-compatible-estimators",
    ],
)
def test_ordinary_labels_are_left_alone(text):
    assert mask(text) == text


def test_backups_of_secret_files_are_secret():
    policy = Policy(Settings())
    backups = [".env~", ".env.bak", "a/.ENV~", "#.env#", "..env.swp", ".env-old", ".env copy", ".env.~2~"]
    backups += ["tls/site.pem.orig", "id_rsa.bak~", ".id_rsa.swp"]
    assert [name for name in backups if not policy.is_secret(name.encode())] == []
    others = ["env~", "main.py.bak", "id_rsa.pub", "id_rsa.pub~", "~", ".bak", ".environment"]
    assert [name for name in others if policy.is_secret(name.encode())] == []


def test_common_credential_files_are_secret_and_their_templates_are_not():
    is_secret = SecretNames(Settings().secret_patterns)
    secret = (
        "../home/.aws/credentials .codex/auth.json .envrc a/.npmrc .netrc prod.env x.auto.tfvars .env.local"
    )
    secret += " .docker/config.json .git-credentials terraform.tfstate.backup config/secrets.yml .ssh/id_work"
    assert [name for name in secret.split() if not is_secret(name)] == []
    others = ".env.example .env.local.sample example.env .env.template~ config.json src/credentials/load.py"
    others += " locales/en/auth.json terraform.tfvars.example secrets.py .ssh/id_work.pub"
    assert [name for name in others.split() if is_secret(name)] == []


def test_an_ordinary_name_is_not_tried_against_each_default_pattern():
    is_secret, tried = SecretNames(Settings().secret_patterns), []
    assert is_secret("home/.gnupg/trustdb.gpg")
    is_secret._matches = tried.append
    assert not any(map(is_secret, ["src/main.py", "web/app.json", "a/.env"]))
    assert tried == ["a/.env"]


def test_a_users_patterns_follow_gitignore():
    is_secret = SecretNames(["/top", "vault/", "a/**", "[!x]y", r"\#z", "!a/open"])
    assert all(map(is_secret, ["top", "b/vault/c", "a/b/c", "zy", "#z"]))
    assert not any(map(is_secret, ["b/top", "vault", "xy", "a/open"]))


@pytest.mark.parametrize(
    ("path", "text", "masked"),
    [
        ("a.py", 'db_password: str = "open sesame"  # why', 'db_password: str = "***"  # why'),
        ("a.js", "headers['apiKey'] = 'abc';", "headers['apiKey'] = '***';"),
        ("a.go", f'use("sk_live_{TAIL}", "mysql://me:abc@db")', 'use("***", "mysql://me:***@db")'),
        ("a.json", '{"client_secret": "abc", "user": "me"}', '{"client_secret": "***", "user": "me"}'),
        ("a.yml", "password: open sesame\r\nsecrets:\r\n  - a", "password: ***\r\nsecrets:\r\n  - a"),
        ("copy", "export MAIL_PW=abc\nHOST=mail", "export MAIL_PW=***\nHOST=mail"),
        ("copy", "machine host login me password abc", "machine host login me password ***"),
        ("pom.xml", "<db.password>abc</db.password>", "<db.password>***</db.password>"),
        ("a.sh", "login --password abc -v", "login --password *** -v"),
        (
            "a",
            "-----BEGIN PRIVATE" + " KEY-----\n" + "a" * 20 + "\nab==",
            "-----BEGIN PRIVATE" + " KEY-----\n***\n***",
        ),
        ("a", "Aaaaaaaaaaaaaaa1" * 4, "***"),
    ],
)
def test_credentials_in_files_are_masked(path, text, masked):
    assert mask_contents(text, path) == masked


@pytest.mark.parametrize(
    ("path", "text"),
    [
        ("a.py", 'token = other\nkey = cache.key(name)\npassword = ""\nif token == "x": pass'),
        ("a.yml", "token: ${{ secrets.TOKEN }}\nauth: true\npassword: $PASSWORD"),
        ("lock.json", f'"integrity": "sha512-{TAIL}{TAIL}=="'),
        ("a.js", 'button({ key: "Enter" })'),
        ("a.md", "The password is asked for once. See basic usage."),
    ],
)
def test_ordinary_contents_are_left_alone(path, text):
    assert mask_contents(text, path) == text


def test_a_patch_is_masked_by_the_type_of_each_file():
    def patch(name, value):
        return f"diff --git a/{name} b/{name}\n--- a/{name}\n+++ b/{name}\n@@ -1 +1 @@\n-token = {value}\n+\n"

    assert mask_patch(patch("a.py", "x") + patch("a.ini", "x")) == patch("a.py", "x") + patch("a.ini", "***")


@pytest.mark.parametrize(
    "label",
    [
        "sed -i s/quince/medlar/ .env",
        "cd api && sed -i -e 's|quince|medlar|g' ./.env.local",
        "echo MAIL=quince >>.env",
        "printf '%s\\n' quince | tee ~/.netrc",
        "Bash: grep quince prod.env",
        "cat >.env <<'EOF'\nquince\nmedlar\nEOF",
        "tee .env <<< quince",
        shlex.join(["sh", "-c", "tool 'quince medlar' > .env"]),
        shlex.join(["python", "-c", "open('.env', 'w').write('quince')"]),
        'Put "quince" in .env.',
    ],
)
def test_a_label_that_mentions_a_secret_file_keeps_the_name_and_no_value(label):
    is_secret = SecretNames(Settings().secret_patterns)
    assert mentions_a_secret_file(label, is_secret)
    masked = mask_arguments(label, is_secret)
    assert "quince" not in masked and "medlar" not in masked
    assert mentions_a_secret_file(masked, is_secret)


@pytest.mark.parametrize(
    "label", ["Don't commit .env, it's mine", "cp .env.example .env", "echo .env >>.gitignore"]
)
def test_a_label_with_no_value_is_left_alone(label):
    assert mask_arguments(label, SecretNames([".env"])) == label
