<#
.SYNOPSIS
Installs or upgrades varve for the present user, from a release archive. Models and settings are not touched.

.EXAMPLE
powershell -ExecutionPolicy Bypass -File install.ps1 varve-0.1.0-x86_64-pc-windows-gnu.zip -StartAtLogon
#>
param(
    # The path or the URL of varve's .zip.
    [Parameter(Mandatory)] [string] $Archive,
    # The folder for the program and its manual.
    [string] $Destination = (Join-Path $env:LOCALAPPDATA 'Programs\varve'),
    # Also starts the server, in a minimized window, whenever you log on.
    [switch] $StartAtLogon,
    # Changes neither the path nor the Start menu.
    [switch] $FilesOnly
)
$ErrorActionPreference = 'Stop'
# Windows PowerShell's progress bar makes a download many times slower.
$ProgressPreference = 'SilentlyContinue'

function Get-FullPath([string] $Path) {
    $ExecutionContext.SessionState.Path.GetUnresolvedProviderPathFromPSPath($Path)
}

# Gives the path of the archive, which is downloaded into $Work if need be.
function Get-VerifiedArchive([string] $Work) {
    if ($Archive -match '^https?://') {
        $file = Join-Path $Work 'download.zip'
        foreach ($suffix in '', '.sha256') {
            Invoke-WebRequest -UseBasicParsing -Uri "$Archive$suffix" -OutFile "$file$suffix"
        }
    } else {
        $file = Get-FullPath $Archive
    }
    if (-not (Test-Path -LiteralPath $file -PathType Leaf)) { throw "there is no file $Archive" }
    if (-not (Test-Path -LiteralPath "$file.sha256")) {
        throw "there is no $Archive.sha256 to verify the archive; download it from the same release"
    }
    if ((Get-FileHash -LiteralPath $file).Hash -ne (-split [IO.File]::ReadAllText("$file.sha256"))[0]) {
        throw "$Archive does not match its checksum; download it again"
    }
    $file
}

function Copy-Release([string] $File, [string] $Work) {
    Add-Type -AssemblyName System.IO.Compression.FileSystem
    $unpacked = Join-Path $Work 'files'
    [IO.Compression.ZipFile]::ExtractToDirectory($File, $unpacked)
    $folder = [IO.Directory]::GetDirectories($unpacked) | Select-Object -First 1
    if (-not $folder -or -not [IO.File]::Exists((Join-Path $folder 'varve.exe'))) {
        throw "$Archive is not varve's archive for Windows"
    }
    [void] [IO.Directory]::CreateDirectory($Destination)
    try {
        [IO.File]::Copy((Join-Path $folder 'varve.exe'), $program, $true)
    } catch {
        throw "cannot write $program; if varve is running, stop it first. $($_.Exception.InnerException.Message)"
    }
    foreach ($source in [IO.Directory]::GetFiles($folder, '*', 'AllDirectories')) {
        $target = Join-Path $Destination $source.Substring($folder.Length + 1)
        [void] [IO.Directory]::CreateDirectory([IO.Path]::GetDirectoryName($target))
        if ($target -ne $program) { [IO.File]::Copy($source, $target, $true) }
    }
}

# The registry is edited directly, because the usual call would expand the variables in the user's other entries.
function Add-ToPath {
    $key = [Microsoft.Win32.Registry]::CurrentUser.CreateSubKey('Environment')
    $entries = @($key.GetValue('Path', '', 'DoNotExpandEnvironmentNames') -split ';' | Where-Object { $_ })
    if ($entries -contains $Destination) { return }
    $key.SetValue('Path', (($entries + $Destination) -join ';'), 'ExpandString')
    # Removing a variable that does not exist still tells the desktop to read the environment again.
    [Environment]::SetEnvironmentVariable('VARVE_INSTALLING', [NullString]::Value, 'User')
}

function Add-Shortcut([string] $SpecialFolder, [int] $WindowStyle) {
    $path = Join-Path ([Environment]::GetFolderPath($SpecialFolder)) 'varve.lnk'
    $shortcut = (New-Object -ComObject WScript.Shell).CreateShortcut($path)
    $shortcut.TargetPath = $program
    $shortcut.WindowStyle = $WindowStyle
    $shortcut.Save()
}

$Destination = Get-FullPath $Destination
$program = Join-Path $Destination 'varve.exe'
$work = [IO.Directory]::CreateDirectory((Join-Path ([IO.Path]::GetTempPath()) ([IO.Path]::GetRandomFileName()))).FullName
try {
    Copy-Release (Get-VerifiedArchive $work) $work
    "Installed $program."
    $normal, $minimized = 1, 7
    if (-not $FilesOnly) {
        Add-ToPath
        Add-Shortcut 'Programs' $normal
        'Start it from the Start menu, or with "varve" in a new terminal.'
    }
    if ($StartAtLogon) { Add-Shortcut 'Startup' $minimized }
} catch {
    [Console]::Error.WriteLine("install.ps1: $($_.Exception.Message)")
    exit 1
} finally {
    [IO.Directory]::Delete($work, $true)
}
